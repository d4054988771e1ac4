import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Digest",
            fields=[
                ("key", models.TextField(primary_key=True, serialize=False)),
                ("revision", models.BigIntegerField()),
                ("body", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="Progress",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("revision", models.BigIntegerField(default=0)),
                ("complete", models.BooleanField(default=False)),
                ("judged_jobs", models.IntegerField(default=0)),
                ("total_jobs", models.IntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Stretch",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("start", models.FloatField()),
                ("end", models.FloatField()),
                ("revision", models.BigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.TextField()),
                ("tenant", models.TextField()),
                ("namespace", models.TextField()),
                ("kind", models.TextField()),
                ("name", models.TextField()),
                ("workload", models.TextField()),
                ("state", models.TextField()),
                ("phase", models.TextField()),
                ("who", models.TextField()),
                ("cause", models.TextField()),
                ("causes", models.TextField()),
                ("culprit", models.TextField()),
                ("local_queue", models.TextField()),
                ("cluster_queue", models.TextField()),
                ("priority", models.BigIntegerField()),
                ("priority_class", models.TextField()),
                ("priority_class_kind", models.TextField()),
                ("cpus", models.FloatField()),
                ("gpus", models.FloatField()),
                ("created", models.FloatField()),
                ("since", models.FloatField()),
                ("started_at", models.FloatField(null=True)),
                ("finished_at", models.FloatField(null=True)),
                ("gone_at", models.FloatField(null=True)),
                ("revision", models.BigIntegerField()),
                ("fingerprint", models.BigIntegerField()),
                ("labels", models.TextField()),
                ("case", models.TextField()),
            ],
            options={
                "indexes": [
                    models.Index(fields=["name", "namespace"], name="verdicts_jo_name_0c3459_idx"),
                    models.Index(fields=["tenant", "state"], name="verdicts_jo_tenant_87265b_idx"),
                    models.Index(fields=["cluster_queue", "state"], name="verdicts_jo_cluster_45a8a8_idx"),
                    models.Index(fields=["created", "id"], name="verdicts_jo_created_402833_idx"),
                    models.Index(fields=["revision"], name="verdicts_jo_revisio_cf50fd_idx"),
                    models.Index(
                        fields=[
                            "gone_at",
                            "state",
                            "cause",
                            "culprit",
                            "namespace",
                            "kind",
                            "cluster_queue",
                            "created",
                            "gpus",
                            "cpus",
                            "priority",
                            "tenant",
                            "name",
                            "local_queue",
                            "priority_class",
                            "priority_class_kind",
                            "causes",
                            "who",
                            "workload",
                        ],
                        name="listing",
                    ),
                    models.Index(condition=models.Q(("phase", "holding")), fields=["cluster_queue"], name="holders"),
                    models.Index(
                        condition=models.Q(("started_at__isnull", False)),
                        fields=["cluster_queue", "started_at", "created"],
                        name="starts",
                    ),
                    models.Index(condition=models.Q(("gone_at__isnull", False)), fields=["key"], name="deleted_jobs"),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("gone_at", None)), fields=("key",), name="one_row_per_live_job"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Series",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("tenant", models.TextField()),
                ("local_queue", models.TextField()),
                ("cluster_queue", models.TextField()),
                ("levels", models.TextField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("cluster_queue", "tenant", "local_queue"), name="one_series")
                ],
            },
        ),
        migrations.CreateModel(
            name="Entry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("tenant", models.TextField()),
                ("source", models.TextField()),
                ("at", models.FloatField()),
                (
                    "type",
                    models.TextField(
                        choices=[
                            ("verdict", "Verdict"),
                            ("event", "Event"),
                            ("eviction", "Eviction"),
                            ("preemption", "Preemption"),
                            ("action", "Action"),
                            ("deletion", "Deletion"),
                        ]
                    ),
                ),
                ("state", models.TextField(default="")),
                ("code", models.TextField(default="")),
                ("message", models.TextField(default="")),
                ("count", models.IntegerField(default=1)),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="timeline",
                        to="verdicts.job",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["type", "at"], name="verdicts_en_type_a76ef7_idx")],
                "constraints": [models.UniqueConstraint(fields=("job", "source"), name="one_entry_per_source")],
            },
        ),
        migrations.CreateModel(
            name="Sample",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.FloatField(db_index=True)),
                ("levels", models.TextField()),
                (
                    "series",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="samples",
                        to="verdicts.series",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["series", "at"], name="verdicts_sa_series__7c99da_idx")],
            },
        ),
    ]
