"""The searches, in plain torch and in native code."""
