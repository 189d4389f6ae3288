"""What can be learnt about the GPU path without a card, and the report for those who have one."""
