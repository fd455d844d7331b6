"""`Study`, and the record in its folder."""
