"""What a scheduler and other machines mean for a run: its place among the ranks, time limits and stalls."""
