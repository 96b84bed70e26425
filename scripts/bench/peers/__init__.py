"""The implementations that one would write without rcnn. Each is measured in a separate process."""
