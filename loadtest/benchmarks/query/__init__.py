"""The search box: its quality on a real shop, what a text model adds, and its speed."""
