"""The API's types: requests, answers, reports and errors."""
