"""The algorithms of R-CNN: arrays in, arrays out."""
