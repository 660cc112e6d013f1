<?xml version="1.0" encoding="UTF-8"?>
<!-- Shared memory with room for several clouds; the default 512 KB loses most of them. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>lidarseg_shm</transport_id>
      <type>SHM</type>
      <segment_size>16777216</segment_size>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>lidarseg_udp</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="lidarseg" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>lidarseg_shm</transport_id>
        <transport_id>lidarseg_udp</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
