"""What turns cost: the prices, the estimates beside each bill, and the reports."""
