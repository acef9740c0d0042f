"""What the compiled backends share: memory layouts, symbolic lengths, stages and row passes."""
