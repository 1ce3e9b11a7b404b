"""Work on a store's rows while nothing serves it: migrating, auditing and repairing."""
