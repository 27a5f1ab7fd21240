"""HTTP: one file per protocol, each a translation onto `exchange.py` and `respond.py`."""
