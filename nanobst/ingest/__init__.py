"""Users' files to token rows: finding them, fields, tables, chats, archives and downloads."""
