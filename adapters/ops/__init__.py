"""What is known of each op, under its ATen name: its sharding rule and its cost. No framework."""
