"""What diagnose.py needs: the sample, the gate, comparisons and the report."""
