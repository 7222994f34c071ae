"""Data files as blocks of rows. Arrow, openpyxl and the standard library parse them."""
