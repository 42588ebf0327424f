"""What a pass over the rows computes: statistics, samples and outputs."""
