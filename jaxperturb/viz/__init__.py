"""Pictures, plots and wording of results, for the commands and for notebooks."""
