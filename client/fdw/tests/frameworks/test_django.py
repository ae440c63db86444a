"""A Django project with its usual apps, and a model that a migration makes a hypertable."""

import io
import os
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import IntegrityError, connection, migrations, models, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.models.functions import TruncDay

START = datetime(2025, 3, 1, tzinfo=UTC)


def migrate(state, *operations):
    migration = migrations.Migration("step", "plant")
    migration.operations = operations
    with connection.schema_editor() as editor:
        return migration.apply(state, editor)


def test_a_project_migrates_writes_and_queries():
    url = urlsplit(os.environ["DATABASE_URL"])
    database = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password, "HOST": url.hostname}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "PORT": url.port, **database}},
        INSTALLED_APPS=[f"django.contrib.{app}" for app in ("contenttypes", "auth", "sessions")],
        SECRET_KEY="test",
    )
    django.setup()
    call_command("migrate")
    user = django.apps.apps.get_model("auth.User").objects.create_user("operator", password="secret")
    assert user.last_login is None

    state = migrate(
        MigrationLoader(connection).project_state(),
        migrations.CreateModel("Sensor", [("id", models.AutoField(primary_key=True)), ("place", models.TextField())]),
        migrations.CreateModel(
            "Reading",
            [
                ("id", models.BigAutoField(primary_key=True)),
                ("time", models.DateTimeField(db_index=True)),
                ("sensor", models.ForeignKey("plant.Sensor", models.CASCADE)),
                ("value", models.IntegerField()),
            ],
        ),
    )
    state = migrate(
        state,
        migrations.RunSQL("ALTER TABLE plant_reading DROP CONSTRAINT plant_reading_pkey"),
        migrations.RunSQL("SELECT create_hypertable('plant_reading', 'time')"),
        migrations.AddConstraint("Reading", models.UniqueConstraint(fields=["sensor", "time"], name="once")),
    )
    sensor, reading = (state.apps.get_model("plant", name) for name in ("Sensor", "Reading"))
    roof, cellar = (sensor.objects.create(place=place) for place in ("roof", "cellar"))
    hours = [START + timedelta(hours=hour) for hour in range(48)]
    reading.objects.bulk_create(reading(time=at, sensor=of, value=at.hour) for at in hours for of in (roof, cellar))
    with pytest.raises(IntegrityError, match="once"), transaction.atomic():
        reading.objects.create(time=START, sensor=roof, value=0)
    reading.objects.bulk_create(
        [reading(time=START, sensor=roof, value=100)],
        update_conflicts=True,
        unique_fields=["sensor", "time"],
        update_fields=["value"],
    )
    assert not reading.objects.update_or_create(time=hours[24], sensor=roof, defaults={"value": 10})[1]
    cellar.delete()

    state = migrate(
        state,
        migrations.AddField("Reading", "checked", models.BooleanField(default=False)),
        migrations.AlterField("Reading", "value", models.FloatField()),
        migrations.RenameField("Reading", "value", "level"),
    )
    readings = state.apps.get_model("plant", "Reading").objects
    assert readings.filter(time__gte=hours[47]).update(level=models.F("level") + 0.5, checked=True) == 1
    days = readings.values_list(TruncDay("time", tzinfo=UTC), "sensor__place").annotate(models.Sum("level"))
    assert sorted(days) == [(hours[0], "roof", 376), (hours[24], "roof", 286.5)]
    assert readings.filter(checked=False).latest("time").time == hours[46]

    call_command("inspectdb", "plant_reading", stdout=(reflected := io.StringIO()))
    assert "unique_together = (('sensor', 'time'),)" in reflected.getvalue()
