"""Jobs in Redis: the RQ worker, and the keys that it shares with the API."""
