"""How far an estimate may be from the truth. One input's interval begins in `mean.py`."""
