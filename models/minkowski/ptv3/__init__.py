"""Point Transformer V3 (Wu et al., 2024), with Sonata, Concerto and Utonia as settings."""
