"""Made-up agents whose right verdict is known. Each module has CASES = {name: (reply, records, is_correct)}."""
