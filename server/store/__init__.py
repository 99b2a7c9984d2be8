"""The SOC's SQLite stores. Each module holds the records and queries of one subject.

soc.db        `SocStore` (soc.py) combines gateways.py, models.py, jobs.py and broker_status.py
incidents.db  `IncidentStore` (incidents.py) combines incident_records.py, verdicts.py and incident_events.py
accounts.db   `AccountStore` (accounts.py)
"""
