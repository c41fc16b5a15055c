"""Quality on public logs, beside classic methods and published figures."""
