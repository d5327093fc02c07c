"""One step on many ranks: who they are, what each holds, and the collectives between them."""
