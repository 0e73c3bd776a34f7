"""Create and open the folder of a translation run, and decide what an untrusted one may do."""
