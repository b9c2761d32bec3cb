"""What keeps a run alive: screening, triage, decisions and the record of incidents."""
