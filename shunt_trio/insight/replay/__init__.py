"""`shunt replay`, in the order of its work: recordings, lines, steps, runs, report."""
