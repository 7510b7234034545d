"""One file for each invariant of the loop. Rules read events, and importing them loads no torch."""
