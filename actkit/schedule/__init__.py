"""What the compiled backends share: memory layouts, symbolic lengths, stages, row passes and the launch recorder."""
