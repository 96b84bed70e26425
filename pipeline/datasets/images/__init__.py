"""Reading of image files: headers, pixels, and the signature of drawn images."""
