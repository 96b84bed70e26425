"""Loading, splitting, validating and exporting labeled images.

`loader.load_dataset` is the entry point. It runs these modules in order:

1. `discovery` lists the files that a path selects.
2. `formats` parses the label files, with one reader per format, or calls a plugin.
3. `matching` assigns an image file to every parsed record.
4. `assembly` reads the image headers, applies `repair` to the boxes, and builds a `types.Dataset`.
5. `merging` combines the results if a directory holds several formats.
"""
