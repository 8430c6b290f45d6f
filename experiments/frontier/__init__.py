"""What each way of tuning keeps of a real model's other tools, beside what it gains on the tuned ones."""
