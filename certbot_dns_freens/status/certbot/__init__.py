"""What `status` reads in certbot's folder. Start at `folder.py`.

None of this imports certbot, so no upgrade of certbot can stop the monitor.
"""
