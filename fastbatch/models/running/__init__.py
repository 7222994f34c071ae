"""Running a backbone on a layout."""
