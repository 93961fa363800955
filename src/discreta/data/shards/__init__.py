"""Files that hold many images, read in place: one module for each format."""
