"""Score networks: DiDiRN, conditioning for any backbone, and the authors' checkpoints."""
