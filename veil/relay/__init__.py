"""A CLI's own terminal UI as a front end: recorded as it goes, and relieved at a usage limit."""
