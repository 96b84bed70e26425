"""One file per preset: its defaults, its graph of steps, and the region encoder of its model."""
