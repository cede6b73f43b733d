"""Work that waits for a worker. Only `dispatch` and `executor` import DBOS."""
