"""`rcnn explain`: the result of each stage for one image, drawn as a grid of panels."""
