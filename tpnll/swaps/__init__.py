"""The stage before training and the diagnosis: from episodes to their swaps, and to the labels of those."""
