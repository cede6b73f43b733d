"""The PostgreSQL of one case, seen from outside."""

import os
import time
from contextlib import suppress

import psycopg

from tests.external.postgres import Cluster
from tests.storm.disk import INSIDE


class Postgres(Cluster):
    def __init__(self):
        # The storm's own namespace has no user but root, as whom the server refuses to run.
        super().__init__(["unshare", "--map-user=1"] if INSIDE in os.environ else [])
        self._connection = None

    def __exit__(self, *exception):
        if self._connection:
            self._connection.close()
        super().__exit__(*exception)

    def rows(self, query):
        while True:
            with suppress(psycopg.OperationalError):  # it is being restarted
                if self._connection is None or self._connection.closed:
                    self._connection = psycopg.connect(f"{self.url}/postgres", autocommit=True)
                return self._connection.execute(query).fetchall()
            time.sleep(0.1)

    def is_writing(self):
        return bool(self.rows("SELECT 1 FROM pg_stat_activity WHERE backend_xid IS NOT NULL"))
