"""What twins train on, and how their predictions become a reading and a choice."""
