"""Many runs: grids, launching, tables and plots."""
