"""Where the plan for a call comes from, and what it needs beside the loop's own memory."""
