"""One module or folder for each framework that trains."""
