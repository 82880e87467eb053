"""What any of our server processes needs: sockets, logging and hardening."""
