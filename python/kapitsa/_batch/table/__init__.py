"""A job whose input and output are tables, as spreadsheets save and open them."""
