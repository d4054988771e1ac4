from django.apps import AppConfig


class EventsConfig(AppConfig):
    name = "kueueui.actions.events"
    label = "warnings"  # table names, migrations and backups depend on it
