"""The Step35 reference graph. Start with `step35.py`."""
