"""The few operations that each back end provides. Callers have checked the input; see ../inputs.py."""
