"""The `economy` profile, which edits a prompt when that lowers the bill, long before the window is full."""
