"""Sessions and turns: routing, failover and the record of what happened."""
